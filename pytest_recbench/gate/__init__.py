"""The gate, which turns readings into verdicts and results. It needs no processes and no torch."""
