"""`log report`: how each policy is doing in service, and what needs a look."""
