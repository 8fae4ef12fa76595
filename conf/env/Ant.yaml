id: Ant-v5
