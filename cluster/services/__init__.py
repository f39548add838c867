"""Starting, joining and stopping Ray and Redis, and placing actors on the cluster."""
