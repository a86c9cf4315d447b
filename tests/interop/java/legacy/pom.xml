<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>trivium.interop</groupId>
    <artifactId>parent</artifactId>
    <version>0</version>
  </parent>
  <artifactId>legacy</artifactId>

  <dependencies>
    <dependency>
      <groupId>com.rabbitmq</groupId>
      <artifactId>amqp-client</artifactId>
      <version>3.4.1</version>
    </dependency>
  </dependencies>
</project>
