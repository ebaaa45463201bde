"""`loops`: any stores."""
