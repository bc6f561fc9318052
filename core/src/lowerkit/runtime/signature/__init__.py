"""A method's calling convention, which is stored in the .pte and checks each call."""
