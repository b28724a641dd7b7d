"""Entries on a GPU. Use them inside `devices.using_device`; importing them needs the `gpu` extra."""
