"""What operators need for torch tensors. It is imported only once a tensor has been seen."""
