"""What lies where: the plan, the pool, the expert cache and the KV pages."""
