"""The update rules of Böck and Heitzinger (2022), one per file, with their equation numbers."""
