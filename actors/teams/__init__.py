"""Teams: the order of the roles' turns, and the replies that each role receives."""
