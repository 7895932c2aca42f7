"""Where torch takes other steps on another device, processor or version, above the operators that the table sees."""
