"""The linear layer's kernel: it quantizes rows, multiplies and finishes in one native call."""
