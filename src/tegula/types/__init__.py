"""Element types, annotations, limits and errors. Imports nothing else of Tegula."""
