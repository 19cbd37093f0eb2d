"""Makes every random draw in a step follow from the seed, the update and the row, however the batch is cut."""
