"""One notional batch, from the loader to summed gradients: plan the cuts, run them, mend what fails."""
