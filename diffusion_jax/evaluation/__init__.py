"""Scoring samples on all devices and hosts, in pieces that outlast a kill."""
