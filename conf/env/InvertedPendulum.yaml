id: InvertedPendulum-v5
