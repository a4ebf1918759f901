"""The mathematics, written once on the array API. Nothing here asks which backend it has."""
