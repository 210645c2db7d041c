"""What a coordinator has to show for its work, and the folder that it goes in."""
