"""The dialects that ITC defines, and what all stages share: types, origins and weights."""
