"""The only importer of ray.rllib: its modules, connectors and EnvRunner, adapted."""
