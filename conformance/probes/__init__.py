"""The suite's own model, data and hook bodies, which write to the ledger as a trainer uses them."""
