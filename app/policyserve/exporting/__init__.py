"""Write a policy as files that need neither Ray nor torch, each only with its proof."""
