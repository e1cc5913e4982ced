"""Trains an open-set head on a frozen backbone, in closed form."""
