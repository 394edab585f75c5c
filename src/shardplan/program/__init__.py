"""From a placed graph to instructions, their schedule and their liveness. Nothing here runs them."""
