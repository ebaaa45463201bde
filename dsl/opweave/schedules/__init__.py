"""How regions become kernels. Each folder has a schedule's match, configs, cost model and hooks. Private."""
