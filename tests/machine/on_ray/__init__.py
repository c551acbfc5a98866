"""The machine on a real Ray, with one actor and with shards."""
