"""Launch, aggregate, plot, analyse and time the training scripts. No script imports this package."""
