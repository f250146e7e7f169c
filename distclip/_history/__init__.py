"""What happened? The metrics, the history, the record on disk, and explaining and plotting them."""
