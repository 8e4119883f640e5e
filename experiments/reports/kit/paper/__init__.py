"""A page as files for a paper: LaTeX tables, figures one column wide with their data, and a methods paragraph."""
