"""All that loads torch: the agent, and a rank's loop, clocks, state, engines and strategies."""
