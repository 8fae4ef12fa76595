"""What agents see and do, as named parts. No torch."""
