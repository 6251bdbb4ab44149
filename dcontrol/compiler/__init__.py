"""The compiler: a traced function becomes a graph of scalars, which a back end then runs."""
