"""Stores past steps, and samples batches from them."""
