"""What a run's config and its env tell about how a policy was trained."""
