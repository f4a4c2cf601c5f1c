"""The Serve applications: a policy, the gateway and jobs."""
