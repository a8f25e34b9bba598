"""Every architecture of transformers, tiny and seeded, compiled and compared with eager."""
