"""The stages of reading a log: find the columns, read their cells, put them on a uniform grid."""
