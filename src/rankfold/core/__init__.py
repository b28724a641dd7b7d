"""What every solver shares: the loop, `Fit`, its posterior, starts and hold-outs."""
