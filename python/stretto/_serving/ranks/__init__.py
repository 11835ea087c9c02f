"""An engine whose model is divided among the ranks of torch.distributed."""
