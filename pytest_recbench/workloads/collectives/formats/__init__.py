"""Reading communication traces from recbench and other tools, and checking that they can replay."""
