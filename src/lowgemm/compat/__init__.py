"""Other libraries' interfaces, as thin translations onto `matmul` and its selection rule."""
