"""The protocol in which updates are gradients."""
