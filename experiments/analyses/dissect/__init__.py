"""The geometry of an encoder's terms, after "How to Dissect a Muppet" (Mickus, Paperno and Constant, 2022)."""
