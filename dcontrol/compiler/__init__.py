"""The compiler: a traced function becomes a graph, which a back end then runs."""
