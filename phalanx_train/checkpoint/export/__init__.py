"""`phalanx export`: writes a cold checkpoint in the formats that other tools load, one file at a time."""
