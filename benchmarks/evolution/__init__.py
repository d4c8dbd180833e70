"""The evolutional networks beside the recipe of their paper, and beside scimba's neural Galerkin method."""
