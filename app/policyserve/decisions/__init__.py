"""The decision log: a server writes raw decisions and rewards, and readers join them."""
