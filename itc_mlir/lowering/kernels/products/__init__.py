"""Matrix products as register tiles. A convolution is one whose rows are pixels."""
