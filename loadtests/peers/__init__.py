"""What policyserve is measured against."""
