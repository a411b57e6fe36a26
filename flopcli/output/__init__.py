"""Reports as text and charts."""
