"""Jobs, trials and attempts, and the workers that claim them."""
