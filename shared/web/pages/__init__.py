"""The pages that both sites have."""
