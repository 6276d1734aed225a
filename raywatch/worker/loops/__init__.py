"""Epoch, batch and step loops that resume at the saved position."""
