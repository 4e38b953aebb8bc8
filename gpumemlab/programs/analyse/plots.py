plot_lines = None  # OLD NAME
